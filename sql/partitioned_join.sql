-- A join with one side pruned and the other partitioned on the GPU. It writes its two small tables
-- to the current folder:  datafusion-cuda -f sql/partitioned_join.sql

copy (select value as id, value % 1000 as cents from range(50000)) to 'sales.parquet';
copy (select value * 2 as id, value / 2000 as day from range(20000) order by 1)
  to 'returns.parquet' options ('format.max_row_group_size' 2000);

-- Tables this small would otherwise stay on the host, in one hash table.
set gpu.mode = force;
set datafusion.execution.target_partitions = 4;
set datafusion.optimizer.repartition_file_min_size = 1;
set datafusion.optimizer.hash_join_single_partition_threshold = 0;
set datafusion.optimizer.hash_join_single_partition_threshold_rows = 0;

-- Of the returns' 10 row groups, 8 are pruned. The sales go from GpuScanExec to GpuPartitionExec.
-- The GPU has no gcd, so the join itself is DataFusion's. Without that, it needs no partitions.
explain analyze
select count(*) as returned, sum(cents) as cents
from 'returns.parquet' r join 'sales.parquet' s on r.id = s.id and gcd(cents, day) > 0
where day >= 8;
