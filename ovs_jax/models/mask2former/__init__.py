"""The components that FC-CLIP, SAN and X-Decoder share.

Parameters keep the official shapes and names: a path joined with dots is a state dict key.
"""
