"""From a module's forward to graphs of ATen operators that hold at every size of its inputs."""
