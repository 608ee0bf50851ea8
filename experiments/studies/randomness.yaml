# Which option takes the cell's seed. The other sources of randomness stay at the script's default, seed 1.
all-four: {option: seed}
init: {option: seeds.init}
order: {option: seeds.order}
augment: {option: seeds.augment}
dropout: {option: seeds.dropout}
