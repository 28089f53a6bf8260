# A row of HDLD's Table 3.
defaults:
  - hdld

name: +Inter +Intra
cross: false
