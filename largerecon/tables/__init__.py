"""Tables of named columns, and their interpretation as a catalogue: roles, units, weights and cuts."""
