name: piped
reader: piped.read
labels: false
