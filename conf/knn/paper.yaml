name: paper
k: 16
weight: 0.2
temperature: 10
index: IVF4096,PQ64
probes: 32
rerank: 0
