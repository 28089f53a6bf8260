name: demo
reader: datamodules.corpora.demo.read
tasks: [de-de, en-en, it-it, zh-zh]
batch_tokens: 512
