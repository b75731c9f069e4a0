// The transport: commands to Python, and its messages back. It reconnects by itself.

const RETRY_MS = 1000;

export function connect({ onOpen, onMessage, onClose }) {
  let socket;
  let sent = 0;
  // The server remembers where a tab was by this name, which a reload keeps.
  const tab = sessionStorage.getItem("hetq-tab") ?? Math.random().toString(36).slice(2);
  sessionStorage.setItem("hetq-tab", tab);

  function open() {
    socket = new WebSocket(`${location.origin.replace(/^http/, "ws")}/hetq/socket?tab=${tab}`);
    socket.onopen = () => {
      sent = 0;
      onOpen();
    };
    socket.onmessage = ({ data }) => {
      const message = JSON.parse(data);
      onMessage({ ...message, settled: message.answered === sent });
    };
    socket.onclose = () => {
      onClose();
      setTimeout(open, RETRY_MS);
    };
  }

  open();
  return (command) => {
    if (socket.readyState !== WebSocket.OPEN) return;
    sent += 1;
    socket.send(JSON.stringify(command));
  };
}
