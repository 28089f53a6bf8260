# The "+Intra" ablation in Table 3 of the HDLD paper.
defaults:
  - hdld

name: +Intra
inter: false
cross: false
