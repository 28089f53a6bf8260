accelerator: cpu
devices: 2
strategy: ddp
