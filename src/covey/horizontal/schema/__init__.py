"""How sites agree a schema through the sum. No site's counts, columns or categories leave alone.

query        the total gives
target       how many sites hold numbers, few values, dates or text in the target
classes      a tally: the labels that five or more rows hold
rows         training, held-out, unlabelled and left-out rows
columns      a tally: the names that three or more sites hold
kinds        for each, how many sites hold numbers, dates or text, or take it for an id
means        filled cells and their sum
categories   a tally: the texts that five or more rows hold
spreads      squared distances from the mean; a second pass loses no digits
"""
