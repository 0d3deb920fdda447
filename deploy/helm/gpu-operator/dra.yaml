# For the GPU Operator with a GPUCluster, which has no RuntimeClass and other node labels.
# The namespace needs the label resource.kubernetes.io/admin-access=true.
daemon:
  runtimeClassName: ""
  dra: true
  nodeSelector:
    nvidia.com/gpu.deploy.dcgm-exporter: null
    nvidia.com/gpu.deploy.client: null
    nvidia.com/gpu.deploy.dcgm-exporter-dra: "true"
