"""A typed vector language over LLVM, with targets and linking. It knows no operator."""
