// Reduces columns by group. A block takes a tile of one column. A thread takes several of its rows,
// and keeps what it has in registers for as long as their group is the same; it then adds to the
// group's cells with atomics that return nothing. Few groups have many copies of their cells, so
// that threads seldom meet, and a warp folds each group's copies afterwards. Of many groups, those
// that a block meets first are summed in its shared memory, which catches any that is frequent.
// Bound by the atomics, unless the groups are so few that each thread first sums in cells of its
// own.
#include "float_sum.cuh"
#include "values.cuh"

// Tasks take turns by block, so that they share a tile's group ids in the cache.
DEVICE Task own_task(const Reduce& job) { return job.tasks[blockIdx.x % job.count]; }
DEVICE u32 own_tile(const Reduce& job) { return blockIdx.x / job.count; }

// The first cell counts a sum's terms, or holds one more than the best row so far.
DEVICE u64* cell(const Reduce& job, const Task& task, u32 index, u32 group, u32 copy) {
  return global(task.cells) + (u64(index) * job.groups + group) * job.copies + copy;
}

DEVICE bool picks_row(const Task& task) {
  return task.reducer == Reducer::Min || task.reducer == Reducer::Max;
}

// Calls `visit` with each of the thread's rows, its group, and what `load` gave for it. The loads
// of several rows go out together.
template <class Load, class Visit>
DEVICE void for_own_rows(const Reduce& job, Load load, Visit visit) {
  constexpr u32 AT_ONCE = 4;
  u32 first = own_tile(job) * ROW_THREADS * job.rows_per_thread + threadIdx.x;
  u32 end = min(job.rows, first + ROW_THREADS * job.rows_per_thread);
  for (; first < end; first += AT_ONCE * ROW_THREADS) {
    u32 groups[AT_ONCE];
    decltype(load(0)) loaded[AT_ONCE];
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; i++) {
      u32 row = min(first + i * ROW_THREADS, job.rows - 1);
      groups[i] = job.ids ? global(job.ids)[row] : 0;
      loaded[i] = load(row);
    }
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; i++) {
      if (first + i * ROW_THREADS < end) visit(first + i * ROW_THREADS, groups[i], loaded[i]);
    }
  }
}

template <class T>
DEVICE const T& slot_at(const Task& task, u32 row) {
  return reinterpret_cast<const T*>(global(task.values.slots.bytes))[row];
}

DEVICE Term term_for(const Task& task, u64 bits) {
  Term term = term_of(bits);
  if (task.reducer == Reducer::FloatSum) return term;
  return half_of_square(term, task.reducer == Reducer::SquareHighs);
}

KERNEL(ROW_THREADS) find_windows(Reduce job) {
  Task task = own_task(job);
  if (!task.windows) return;
  auto load = [&](u32 row) { return slot_at<u64>(task, row); };
  for_own_rows(job, load, [&](u32 row, u32 group, u64 bits) {
    if (!is_set(task.values.validity, row)) return;
    Window own;
    if (task.reducer == Reducer::MergeFloatSums) {
      own = slot_at<FloatSum>(task, row).window;
    } else {
      Term term = term_for(task, bits);
      own = {lowest_bin(term), term.specials};
    }
    Window* all = task.windows + group;
    // A stale window costs only an atomic.
    const Window* seen = all;
    if (own.lowest_bin > seen->lowest_bin) atomicMax(&all->lowest_bin, own.lowest_bin);
    if (own.specials && own.specials & ~seen->specials) atomicOr(&all->specials, own.specials);
  });
}

// Of two cells' contents, whether `ours` is the better. A null is better only than nothing.
DEVICE bool is_better(const Task& task, u64 ours, u64 theirs) {
  if (!ours || !theirs) return ours;
  if (!is_set(task.values.validity, ours - 1)) return false;
  if (!is_set(task.values.validity, theirs - 1)) return true;
  int order = compare_values(task.values, ours - 1, task.values, theirs - 1);
  return task.reducer == Reducer::Min ? order < 0 : order > 0;
}

DEVICE void pick_rows(const Reduce& job, const Task& task, u32 copy) {
  u32 current = 0;
  u64 best = 0;
  auto flush = [&] {
    u64* shared = cell(job, task, 0, current, copy);
    for (u64 held = *static_cast<volatile u64*>(shared); is_better(task, best, held);) {
      u64 seen = atomicCAS(shared, held, best);
      held = seen == held ? best : seen;
    }
    best = 0;
  };
  auto load = [&](u32 row) { return u64(row) + 1; };
  for_own_rows(job, load, [&](u32, u32 group, u64 candidate) {
    if (group != current && best) flush();
    current = group;
    if (is_better(task, candidate, best)) best = candidate;
  });
  if (best) flush();
}

// Signed digits of 32 bits need no carries, and most are zero.
DEVICE void add_integer(u64 (&digits)[DIGITS], i128 value) {
#pragma unroll
  for (u32 i = 0; i < DIGITS; i++) {
    i64 digit = i32(value);
    digits[i] += digit;
    value = i128(u128(value) - u128(i128(digit))) >> 32;
  }
}

// Passes what the thread's rows add to a group's cell to `add`, with the cell's index and the
// group. `add_value` puts what `load` gave for a row of a group into the digits.
template <class Load, class AddValue, class Add>
DEVICE void add_rows(const Reduce& job, const Task& task, Load load, AddValue add_value, Add add) {
  bool is_counted = task.reducer == Reducer::Count || task.validity;
  u32 current = 0, terms = 0;
  u64 digits[DIGITS] = {};
  auto flush = [&] {
    if (is_counted && terms) add(0, current, u64(terms));
    terms = 0;
#pragma unroll
    for (u32 i = 0; i < DIGITS; i++) {
      if (digits[i]) add(1 + i, current, digits[i]);
      digits[i] = 0;
    }
  };
  for_own_rows(job, load, [&](u32 row, u32 group, auto loaded) {
    if (!is_set(task.values.validity, row)) return;
    if (group != current) flush();
    current = group;
    terms++;
    add_value(digits, group, loaded);
  });
  flush();
}

template <class Add>
DEVICE void sum_rows(const Reduce& job, const Task& task, Add add) {
  using Digits = u64(&)[DIGITS];
  auto itself = [](u32 row) { return row; };
  if (task.reducer == Reducer::Count) {
    add_rows(
        job, task, itself, [](Digits, u32, u32) {}, add);
  } else if (task.reducer == Reducer::MergeFloatSums) {
    auto add_state = [&](Digits digits, u32 group, u32 row) {
      add_sum(digits, task.windows[group].lowest_bin, slot_at<FloatSum>(task, row));
    };
    add_rows(job, task, itself, add_state, add);
  } else if (task.windows) {
    auto add_bits = [&](Digits digits, u32 group, u64 bits) {
      add_term(digits, task.windows[group].lowest_bin, term_for(task, bits));
    };
    add_rows(
        job, task, [&](u32 row) { return slot_at<u64>(task, row); }, add_bits, add);
  } else {
    auto add_number = [&](Digits digits, u32, i128 number) {
      if (task.width <= 8) return void(digits[0] += number);
      add_integer(digits, task.reducer == Reducer::SumOfHighs ? number >> 64 : number);
    };
    add_rows(
        job, task, [&](u32 row) { return number_at(task.values, row); }, add_number, add);
  }
}

DEVICE bool takes_seat(u64* seat, u64 comer) {
  u64 holder = *static_cast<volatile u64*>(seat);
  if (!holder) holder = atomicCAS(seat, 0, comer);
  return !holder || holder == comer;
}

KERNEL(ROW_THREADS) accumulate(Reduce job) {
  Task task = own_task(job);
  u32 copy = (own_tile(job) * ROW_THREADS + threadIdx.x) & (job.copies - 1);
  if (picks_row(task)) return pick_rows(job, task, copy);
  u64* own = dynamic_shared<u64>() + threadIdx.x;
  u32 own_cells = job.near == Near::OwnCells ? task.cell_count * job.groups : 0;
  for (u32 at = 0; at < own_cells; at++) own[at * ROW_THREADS] = 0;
  // Each seat's group, counted from 1, and then its cells.
  u64* seats = dynamic_shared<u64>();
  bool has_seats = job.near == Near::Seats;
  if (has_seats) {
    for (u32 at = threadIdx.x; at < (1 + task.cell_count) * SEATS; at += ROW_THREADS) seats[at] = 0;
    __syncthreads();
  }
  sum_rows(job, task, [&](u32 index, u32 group, u64 value) {
    if (own_cells) {
      own[(index * job.groups + group) * ROW_THREADS] += value;
    } else if (has_seats && takes_seat(seats + group % SEATS, group + 1)) {
      atomicAdd(seats + (1 + index) * SEATS + group % SEATS, value);
    } else {
      atomicAdd(cell(job, task, index, group, copy), value);
    }
  });
  for (u32 at = 0; at < own_cells; at++) {
    if (u64 sum = own[at * ROW_THREADS]) atomicAdd(cell(job, task, 0, at, copy), sum);
  }
  if (!has_seats) return;
  __syncthreads();
  for (u32 at = threadIdx.x; at < task.cell_count * SEATS; at += ROW_THREADS) {
    if (u64 sum = seats[SEATS + at])
      atomicAdd(cell(job, task, at / SEATS, seats[at % SEATS] - 1, copy), sum);
  }
}

KERNEL(ROW_THREADS) fold_copies(Reduce job) {
  Task task = own_task(job);
  u32 group = own_tile(job) * (ROW_THREADS / WARP) + warp_in_block();
  if (group >= job.groups) return;
  auto combine = [&](u64 left, u64 right) {
    return picks_row(task) ? is_better(task, left, right) ? left : right : left + right;
  };
  for (u32 index = 0; index < task.cell_count; index++) {
    u64 *copies = cell(job, task, index, group, 0), folded = 0;
    for (u32 copy = lane(); copy < job.copies; copy += WARP) folded = combine(folded, copies[copy]);
    folded = warp_reduce(folded, combine);
    if (lane() == 0) copies[0] = folded;
  }
}

// A thread for each group.
KERNEL(ROW_THREADS) write_results(Reduce job) {
  Task task = own_task(job);
  u32 group = own_tile(job) * ROW_THREADS + threadIdx.x;
  u64 first = group < job.groups ? *cell(job, task, 0, group, 0) : 0;
  if (task.validity) store_bit(task.validity, group, job.groups, first != 0);
  if (group >= job.groups) return;
  if (picks_row(task)) {
    reinterpret_cast<u32*>(task.results)[group] = first - 1;
  } else if (task.reducer == Reducer::Count) {
    reinterpret_cast<u64*>(task.results)[group] = first;
  } else if (task.windows) {
    FloatSum& sum = reinterpret_cast<FloatSum*>(task.results)[group];
    for (u32 i = 0; i < DIGITS; i++) sum.digits[i] = *cell(job, task, 1 + i, group, 0);
    sum.window = task.windows[group];
  } else {
    u128 sum = 0;
    for (u32 i = 0; i + 1 < task.cell_count; i++)
      sum += u128(i64(*cell(job, task, 1 + i, group, 0))) << 32 * i;
    store_integer(task.results, task.width, group, sum);
  }
}
