# A row of HDLD's Table 3.
defaults:
  - hdld

name: +Intra
inter: false
cross: false
