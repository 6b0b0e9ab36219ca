"""The models that the default uses on the spectra of `FrontEnd.auto`, trained on augmented copies."""
