# A target for each parser.
