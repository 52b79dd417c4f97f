"""Work on whole data files, in any format and in bounded memory."""
