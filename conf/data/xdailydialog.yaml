name: xdailydialog
reader: datamodules.corpora.xdailydialog.read
