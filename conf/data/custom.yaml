name: custom
reader: datamodules.corpora.custom.read
tasks: ["${data.language}-${data.language}"]
labels: false
