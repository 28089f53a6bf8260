name: dailydialog
reader: datamodules.corpora.dailydialog.read
turns: hdld
labels: false
