name: adaptive
adaptive: true
k: 32
