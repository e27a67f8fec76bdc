"""Two public, human-labelled data sets as annotated text. docs/public-data.md describes them."""
