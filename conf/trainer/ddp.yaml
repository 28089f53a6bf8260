accelerator: gpu
devices: auto
strategy: ddp
