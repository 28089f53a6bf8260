# The "+Inter +Intra" ablation in Table 3 of the HDLD paper.
defaults:
  - hdld

name: +Inter +Intra
cross: false
