# For the GPU Operator with cdi.nriPluginEnabled, which has no RuntimeClass. The toolkit heeds the
# annotation only in its own namespace, and those in its NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES.
daemon:
  runtimeClassName: ""
  podAnnotations:
    nvidia.cdi.k8s.io/container.daemon: management.nvidia.com/gpu=all
