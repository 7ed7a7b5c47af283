// Loads native libraries and starts a child process.
public class Ran {
  public static void main(String[] arguments) throws Exception {
    java.net.InetAddress.getLoopbackAddress();
    System.exit(new ProcessBuilder("echo", "ran").inheritIO().start().waitFor());
  }
}
