"""Counts texts across nodes through the sum, and reveals only those that are common.

1. Nodes count their texts under a keyed hash whose key the coordinator lacks. The counts go in an
   invertible Bloom lookup table (Goodrich and Mitzenmacher 2011), which adds like any vector.
   From the total the coordinator lists each hash with its count, and no text.
2. The coordinator asks for the text behind the common hashes and claims a count for each. Every
   node adds ρ × its own count, and the first subtracts ρ × the claim, for a keyed random ρ. The
   text shows through only if the claim is true, so a lie about a rare text yields noise.
3. A keyed proof comes out with each text. Nodes answer questions only about texts with a proof.

A node that colludes with the coordinator has the key, and the two can then read the rare texts.
"""
