# The "+Inter" ablation in Table 3 of the HDLD paper.
defaults:
  - hdld

name: +Inter
intra: false
cross: false
