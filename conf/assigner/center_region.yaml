name: center_region # FSAF's
