# k, temperature and weight are tuned on the novel validation examples.
name: tuned
max_k: 1024
by_distance: true
