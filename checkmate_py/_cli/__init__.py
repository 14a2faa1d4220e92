"""The command line. It only combines the library's stages."""
