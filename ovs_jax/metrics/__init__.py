"""Layer 4: mIoU, PQ and AP, and predictions in COCO's formats."""
