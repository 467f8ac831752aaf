# `photos` on a real set, as an example: about six minutes on 2 CPU cores.
# The images are not shipped: give your copy of TrashNet with --data.
extends: photos
title: Which pretrained model sorts waste best?
note: >-
  This is TrashNet, by Gary Thung and Mindy Yang, in a copy that was shrunk and saved again as JPEG. So its
  figures are not comparable with published ones.
data: ../data/trashnet.zip
