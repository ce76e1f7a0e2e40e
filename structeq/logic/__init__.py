"""The trusted part of the prover: if anything here is wrong, a proof may be. It never imports the search."""
