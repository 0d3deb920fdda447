# For the GPU Operator 26.7 or newer with a ClusterPolicy. Before it unloads the driver, it waits
# for the pods that select this label to end.
daemon:
  nodeSelector:
    nvidia.com/gpu.deploy.dcgm-exporter: null
    nvidia.com/gpu.deploy.client: "true"
