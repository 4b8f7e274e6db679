#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace tilewright {
namespace {

class Pool {
 public:
  void Run(unsigned long helpers, const std::function<void()>& work) {
    std::unique_lock caller(one_caller_, std::try_to_lock);
    if (!caller) return work();
    std::unique_lock lock(mutex_);
    try {
      for (; threads_ < helpers; ++threads_) std::thread([this] { Serve(); }).detach();
    } catch (const std::system_error&) {  // the threads that did start will do
    }
    work_ = &work;
    openings_ = helpers;
    lock.unlock();
    wake_.notify_all();
    work();
    lock.lock();
    openings_ = 0;
    idle_.wait(lock, [this] { return busy_ == 0; });
  }

 private:
  void Serve() {
    for (std::unique_lock lock(mutex_);;) {
      wake_.wait(lock, [this] { return openings_ > 0; });
      --openings_;
      ++busy_;
      lock.unlock();
      (*work_)();
      lock.lock();
      if (--busy_ == 0) idle_.notify_one();
    }
  }

  std::mutex one_caller_, mutex_;
  std::condition_variable wake_, idle_;
  const std::function<void()>* work_ = nullptr;
  unsigned long threads_ = 0, openings_ = 0, busy_ = 0;
};

// The pool is never freed, since its threads outlive main. A forked child has none of them, and starts its own.
std::atomic<Pool*> pool = new Pool;
const int kForkHook = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });

// Counts the processors that this process may use.
int ProcessorCount() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace

void RunTogether(unsigned long helpers, const std::function<void()>& work) {
  if (helpers > 0) helpers = std::min<unsigned long>(helpers, ProcessorCount() - 1);
  helpers == 0 ? work() : pool.load()->Run(helpers, work);
}

}  // namespace tilewright
