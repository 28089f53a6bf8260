# A row of HDLD's Table 3.
defaults:
  - hdld

name: +Inter
intra: false
cross: false
