"""The only code that calls NVML. It runs in a child process, since any call may never return."""
