beams: 1
