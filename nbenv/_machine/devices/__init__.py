"""The devices of torch, torch_xla, JAX and MLX. A framework is imported only when the user asks for a device."""
