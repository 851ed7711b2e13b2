namespace store {
volatile int hits;
struct Cache {
    static volatile long size;
};
volatile long Cache::size;
__attribute__((noinline)) void add(int n) { hits = n; }
__attribute__((noinline)) void add(double) { Cache::size = 1; }
}  // namespace store

int main() {
    for (int i = 0; i < 3; i++) store::add(i);
    store::add(0.5);
}
