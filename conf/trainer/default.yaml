# Use one device: a GPU if there is one, and otherwise the CPU.
devices: 1
