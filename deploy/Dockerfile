# The daemon and the gateway. From the checkout: docker build -f deploy/Dockerfile -t underrun .
FROM python:3.12-slim AS build
COPY . /src
RUN python -m venv /opt/underrun && /opt/underrun/bin/pip install --no-cache-dir /src

FROM python:3.12-slim
COPY --from=build /opt/underrun /opt/underrun
# NVIDIA's container runtime supplies NVML. The image holds no driver, no CUDA and no torch.
ENV PATH=/opt/underrun/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=utility
EXPOSE 19400 19401
ENTRYPOINT ["underrun"]
CMD ["serve"]
