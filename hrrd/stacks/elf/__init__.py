"""Finding ELF files and their debug files, and reading their symbols."""
