fn main() {
    testkit::stand_in::main();
}
