name: opensubtitles
reader: datamodules.corpora.opensubtitles.read
tasks: ["${data.language}-${data.language}"]
turns: hdld
labels: false
