"""Images, vocabularies, labelled datasets and the input pipeline."""
