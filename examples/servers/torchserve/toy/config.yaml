minWorkers: 1
maxWorkers: 1
batchSize: 16
maxBatchDelay: 20
