"""The prompt templates and class names of the published models, in their exact spelling."""


def _split_items(text: str) -> tuple[str, ...]:
    return tuple(map(str.strip, text.split("|")))


VILD_TEMPLATES = _split_items("""
a photo of a {}. | This is a photo of a {} | There is a {} in the scene |
There is the {} in the scene | a photo of a {} in the scene | a photo of a small {}. |
a photo of a medium {}. | a photo of a large {}. | This is a photo of a small {}. |
This is a photo of a medium {}. | This is a photo of a large {}. |
There is a small {} in the scene. | There is a medium {} in the scene. |
There is a large {} in the scene.
""")
"""The prompts of FC-CLIP and SAN."""

IMAGENET_TEMPLATES = _split_items("""
{}. | a photo of a {}. | a bad photo of a {}. | a photo of many {}. | a sculpture of a {}. |
a photo of the hard to see {}. | a low resolution photo of the {}. | a rendering of a {}. |
graffiti of a {}. | a bad photo of the {}. | a cropped photo of the {}. | a tattoo of a {}. |
the embroidered {}. | a photo of a hard to see {}. | a bright photo of a {}. |
a photo of a clean {}. | a photo of a dirty {}. | a dark photo of the {}. | a drawing of a {}. |
a photo of my {}. | the plastic {}. | a photo of the cool {}. | a close-up photo of a {}. |
a black and white photo of the {}. | a painting of the {}. | a painting of a {}. |
a pixelated photo of the {}. | a sculpture of the {}. | a bright photo of the {}. |
a cropped photo of a {}. | a plastic {}. | a photo of the dirty {}. |
a jpeg corrupted photo of a {}. | a blurry photo of the {}. | a photo of the {}. |
a good photo of the {}. | a rendering of the {}. | a {} in a video game. | a photo of one {}. |
a doodle of a {}. | a close-up photo of the {}. | the origami {}. | the {} in a video game. |
a sketch of a {}. | a doodle of the {}. | a origami {}. | a low resolution photo of a {}. |
the toy {}. | a rendition of the {}. | a photo of the clean {}. | a photo of a large {}. |
a rendition of a {}. | a photo of a nice {}. | a photo of a weird {}. | a blurry photo of a {}. |
a cartoon {}. | art of a {}. | a sketch of the {}. | a embroidered {}. |
a pixelated photo of a {}. | itap of the {}. | a jpeg corrupted photo of the {}. |
a good photo of a {}. | a plushie {}. | a photo of the nice {}. | a photo of the small {}. |
a photo of the weird {}. | the cartoon {}. | art of the {}. | a drawing of the {}. |
a photo of the large {}. | a black and white photo of a {}. | the plushie {}. |
a dark photo of a {}. | itap of a {}. | graffiti of the {}. | a toy {}. | itap of my {}. |
a photo of a cool {}. | a photo of a small {}. | a tattoo of the {}.
""")
"""X-Decoder's prompts: the name alone, and CLIP's 80 ImageNet templates."""

COCO_CLASSES = _split_items("""
person | bicycle | car | motorcycle | airplane | bus | train | truck | boat | traffic light |
fire hydrant | stop sign | parking meter | bench | bird | cat | dog | horse | sheep | cow |
elephant | bear | zebra | giraffe | backpack | umbrella | handbag | tie | suitcase | frisbee |
skis | snowboard | sports ball | kite | baseball bat | baseball glove | skateboard | surfboard |
tennis racket | bottle | wine glass | cup | fork | knife | spoon | bowl | banana | apple |
sandwich | orange | broccoli | carrot | hot dog | pizza | donut | cake | chair | couch |
potted plant | bed | dining table | toilet | tv | laptop | computer mouse | remote control |
keyboard | cell phone | microwave | oven | toaster | sink | refrigerator | book | clock | vase |
scissors | teddy bear | hair drier | toothbrush | banner | blanket | bridge | cardboard |
counter | curtain | door | wooden floor | flower | fruit | gravel | house | light | mirror |
net | pillow | platform | playing field | railroad | river | road | roof | sand | sea | shelf |
snow | stairs | tent | towel | brick wall | stone wall | tiled wall | wooden wall | water |
window blind | window | tree | fence | ceiling | sky | cabinet | table | floor | pavement |
mountain | grass | dirt | paper | food | building | rock | wall | rug
""")
"""The 133 classes of COCO's panoptic task."""
