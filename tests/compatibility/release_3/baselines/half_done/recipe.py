"""The calls behind this entry. Edit them and run this file: kept features are used again."""

from pathlib import Path

import kitlib as kit

out = Path('/tmp/release_3/baselines/half_done')

files = [
    '/tmp/release_3/records/plain/train/train00-64.tfrec',
]
train = kit.open_records(files, out / 'train_table.json')

files = [
    '/tmp/release_3/records/plain/test/test00-12.tfrec',
]
test = kit.open_records(files, out / 'test_table.json')

config = kit.Config(
    backbone='tiny',
    size=16,
    metadata=('sex', 'age_approx', 'anatom_site_general_challenge', 'colour', 'view'),
    train_target='diagnosis',
    positive_class='melanoma',
    metric='log_loss',
)
probe_16px = kit.probe(config, train, test, out=out / 'probe_16px')

entry = probe_16px
print(entry)
entry.save(out / 'entry')
kit.write_submission(entry, '/tmp/release_3/data/sample_submission.csv', out / 'submission.csv')
