//! The signals that a job can be sent while it runs.

use crate::scalar::words;

words! {
    /// It also reads the numbers that Linux gives them.
    SignalName {
        Hup = "HUP" | "SIGHUP" | "1",
        Int = "INT" | "SIGINT" | "2",
        Quit = "QUIT" | "SIGQUIT" | "3",
        Abrt = "ABRT" | "SIGABRT" | "6",
        Kill = "KILL" | "SIGKILL" | "9",
        #[default]
        Usr1 = "USR1" | "SIGUSR1" | "10",
        Usr2 = "USR2" | "SIGUSR2" | "12",
        Pipe = "PIPE" | "SIGPIPE" | "13",
        Alrm = "ALRM" | "SIGALRM" | "14",
        Term = "TERM" | "SIGTERM" | "15",
        Cont = "CONT" | "SIGCONT" | "18",
        Stop = "STOP" | "SIGSTOP" | "19",
        Tstp = "TSTP" | "SIGTSTP" | "20",
        Ttin = "TTIN" | "SIGTTIN" | "21",
        Ttou = "TTOU" | "SIGTTOU" | "22",
        Urg = "URG" | "SIGURG" | "23",
        Xcpu = "XCPU" | "SIGXCPU" | "24",
        Winch = "WINCH" | "SIGWINCH" | "28",
    }
}

words! {
    /// Which of a job's processes get a signal.
    SignalTarget { #[default] Ranks = "ranks", Steps = "steps", Command = "command", All = "all" }
}
