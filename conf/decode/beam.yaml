beams: 5
