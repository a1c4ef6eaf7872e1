"""What several readers share: parsers of files, and the rules chosen from them."""
