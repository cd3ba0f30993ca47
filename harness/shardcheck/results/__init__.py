"""What users store and read: result files, expectations and the matrix. No processes here."""
